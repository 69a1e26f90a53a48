"""Sessions that learn value functions, one or many, from transitions or observations."""
