"""The public methods, one mixin for each task. Every container inherits them all."""
