"""What every declaration is built from: the base model, the kinds of value, and their schema."""
