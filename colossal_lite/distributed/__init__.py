"""How the ranks are arranged, what each holds of a tensor, and how they agree or fail together. Nothing is public."""
