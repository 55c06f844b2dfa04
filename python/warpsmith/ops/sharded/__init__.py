"""The ops on DTensors. Each op imports its rule when it first meets one, since DTensor takes a second to import."""
