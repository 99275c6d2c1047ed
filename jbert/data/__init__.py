"""Files to documents, documents to a token store or to labelled examples, and those to packed rows."""
