"""What a model could reach on a GPU, by arithmetic."""
