"""The command line: its commands, their options, and the tables that they read and write."""
