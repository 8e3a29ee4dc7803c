"""From float weights to products of integers, in three steps.

`narrow` chooses the weights and stores them. `round_operands` spells out what that means for each
product, in a program that is about to run. `legalise` leaves only what the backend has kernels for.
"""
