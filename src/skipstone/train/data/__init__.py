"""The first stage: users' data, run through the target model, as training examples."""
