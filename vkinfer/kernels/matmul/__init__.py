"""Matrix multiplication, and the convolutions and pools that share its machinery."""
