"""What towers cost a pipeline of two CPU ranks, under each placement."""
