"""Fitted models, which score, describe and save themselves without Spark."""
