"""A closed-form fit, with its sums spread over devices and saved as they go."""
