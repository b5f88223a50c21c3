//! The image of the template `base`.
