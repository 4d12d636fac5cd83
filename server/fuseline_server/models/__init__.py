"""What a name stands for, and what a kind of call to it costs."""
