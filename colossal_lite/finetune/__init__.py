"""The ready-made fine-tuning job behind the command line. Nothing in here is public."""
