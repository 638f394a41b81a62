"""The loops of `pb`, `pbaf`, `svmaf` and `jlf-af`, from feature maps to votes."""
