"""What may pass between steps: how a value is copied, stored, compared and shown."""
