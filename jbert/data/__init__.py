"""Files to documents, documents to a token store, the store to packed and masked rows."""
