"""What an evaluator is given, and what it must give back."""
