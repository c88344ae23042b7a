"""What has learned: a model of gradient steps or of a closed-form fit, behind one interface."""
