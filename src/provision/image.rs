//! What the base image is made from.

use std::io::{Seek, SeekFrom};

use anyhow::Result;

use crate::{
    core::user_error::user_error,
    project::Project,
    sandbox::{DOCKERFILE, Source, bundle},
};

/// Where the image comes from: a name, or the user's Dockerfile beside the files of HEAD. A build has the
/// network, so it never sees another commit.
pub async fn image_source(project: &Project) -> Result<Source> {
    let file = match (&project.config.sandbox.image, &project.config.sandbox.dockerfile) {
        (Some(name), _) => return Ok(Source::Image(name.clone())),
        (None, Some(file)) => file,
        (None, None) => {
            return Err(user_error(
                "no image is set",
                "add image = \"…\" under [sandbox] in atoll.toml; any Linux image with sh and git will do",
            ));
        }
    };
    let dockerfile = std::fs::read(project.path(file))
        .map_err(|error| user_error(format!("cannot read {file}: {error}"), "fix `dockerfile`"))?;
    let mut tracked = tempfile::tempfile()?;
    project.repository.git(["archive", "HEAD"]).stdout(tracked.try_clone()?).run().await?;
    // Without the empty blocks that end an archive, so that the Dockerfile comes last and no tracked file replaces it.
    tracked.rewind()?;
    let mut end = 0;
    for entry in tar::Archive::new(&tracked).entries_with_seek()? {
        end = entry.map(|entry| entry.raw_file_position() + entry.size().next_multiple_of(512))?;
    }
    tracked.set_len(end)?;
    tracked.seek(SeekFrom::End(0))?;
    let mut context = tar::Builder::new(tracked);
    bundle::add(&mut context, DOCKERFILE.as_ref(), dockerfile.len() as u64, &dockerfile[..])?;
    Ok(Source::Context(context.into_inner()?))
}
