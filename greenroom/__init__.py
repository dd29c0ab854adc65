"""greenroom"""
