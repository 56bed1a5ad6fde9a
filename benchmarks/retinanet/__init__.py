"""RetinaNet on Open Images."""
