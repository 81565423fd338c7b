"""flowrt's own operators. No model holds them: rewrites make them."""
