"""What the checks of exceptions share. Exactly one of them explains any one exception."""
