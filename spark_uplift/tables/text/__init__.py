"""Tables kept as text: finding their layout, splitting them into cells, typing the cells, and writing CSV."""
