"""`jbert benchmark`: check and time the hardware at hand."""
