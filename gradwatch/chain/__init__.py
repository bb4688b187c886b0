"""What the user asked for: processors, patterns and the plan of who hits whom."""
