"""What a `finetune` job will need on each rank, worked out from a model's config. Nothing in here is public."""
