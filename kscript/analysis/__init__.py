"""What a kernel touches and when, and the validator that every schedule step passes."""
