"""What a trained backbone has learnt, beyond one accuracy."""
