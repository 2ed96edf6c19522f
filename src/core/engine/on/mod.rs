//! What the engine does on the inputs that concern several of its parts.

mod landing;
mod readings;
mod requests;
