"""Refit the costs that the planner balances, on the card at hand."""
