"""What evolves: the interface, and the organisms that ship with the product."""
