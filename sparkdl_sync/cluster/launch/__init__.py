"""One attempt on a gang of workers, whatever starts them."""
