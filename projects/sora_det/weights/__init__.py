"""The stored formats of weights and exports, the zoo, transfer and fine-tuning."""
