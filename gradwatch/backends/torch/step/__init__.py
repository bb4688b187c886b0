"""What happens around one `optimizer.step()`: the chain, and each call's entry in the journal."""
