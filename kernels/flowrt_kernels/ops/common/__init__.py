"""What operators of many families share: shape rules, batch rules, operands and sums."""
