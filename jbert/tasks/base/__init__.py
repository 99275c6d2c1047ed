"""What the tasks share: their interface, and the two kinds of data that they train on."""
