"""Generated inputs, stand-ins and reference answers that several tests share."""
