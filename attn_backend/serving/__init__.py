"""What any inference engine needs between its scheduler and `Plan`. It imports no engine."""
