"""What a call needs once its code exists: signatures, argument checks, arrays and queues."""
