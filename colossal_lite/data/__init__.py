"""From a user's file to a step's token ids: sources > records > chat > samples > steps. Nothing in here is public."""
