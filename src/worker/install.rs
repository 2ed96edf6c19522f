//! Makes the user's image fit for sandboxes: a user that is not root, with a home and a worktree.

use std::{
    fs,
    os::unix::{
        fs::{PermissionsExt, lchown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::worktree::{Worktree, append};
use crate::link::{BUNDLE, Report, WORKTREE};

const OWN_ID: u32 = 10001;

struct User {
    uid: u32,
    gid: u32,
    home: PathBuf,
}

pub fn install(image_user: &str, runtime: Option<&str>) -> Result<Report> {
    let user = user(image_user)?;
    // Whatever the image keeps there would be committed as the agent's work.
    _ = fs::rename(WORKTREE, format!("{WORKTREE}.image"));
    Worktree::at(WORKTREE).init()?;
    for folder in [&user.home, Path::new(WORKTREE)] {
        fs::create_dir_all(folder)?;
        for entry in WalkDir::new(folder).same_file_system(true) {
            lchown(entry?.path(), Some(user.uid), Some(user.gid))?;
        }
    }
    fs::create_dir_all("/tmp")?;
    fs::set_permissions("/tmp", fs::Permissions::from_mode(0o1777))?;
    trust_own_certificates()?;
    try_out(&user, "sh", &["-c", "git --version"]).context("the image needs `sh` and `git`")?;
    // The first start also lets a runtime unpack itself, once for all sandboxes.
    if let Some(runtime) = runtime.filter(|runtime| try_out(&user, runtime, &["--version"]).is_err()) {
        add_missing_libraries()?;
        try_out(&user, runtime, &["--version"]).context("the agent runtime does not start in this image")?;
    }
    Ok(Report::Installed { uid: user.uid, gid: user.gid })
}

/// As much of that as a pod's own user can do, in each pod.
pub fn set_up_pod() -> Result<()> {
    _ = fs::remove_dir_all(Path::new(BUNDLE).join("parcel"));
    fs::create_dir_all(std::env::var("HOME")?).context("cannot make a home")?;
    Worktree::at(WORKTREE).init()?;
    // A volume belongs to root, and git distrusts a worktree that is someone else's.
    answers(Command::new("git").args(["config", "--global", "--add", "safe.directory", WORKTREE]).current_dir("/"))?;
    trust_own_certificates()
}

fn trust_own_certificates() -> Result<()> {
    let own_certificates = fs::read_to_string("/etc/ssl/certs/ca-certificates.crt").unwrap_or_default();
    append(&Path::new(BUNDLE).join("ca.pem"), &own_certificates)
}

/// The image's own user. In place of root, a new one that takes over root's home, where toolchains often are.
fn user(named: &str) -> Result<User> {
    let (name, group) = named.split_once(':').unwrap_or((named, ""));
    let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let mut accounts =
        passwd.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 6);
    let account = accounts.find(|fields| fields[0] == name || fields[2] == name);
    let uid = account.as_ref().map_or(name, |fields| fields[2]).parse().ok().filter(|&uid| uid != 0);
    let home = match (&account, std::env::var("HOME")) {
        (_, Ok(home)) if !["/", "/root", ""].contains(&home.as_str()) => home,
        (Some(fields), _) if fields[5].len() > 1 => fields[5].to_owned(),
        _ if uid.is_none() => "/root".to_owned(),
        _ => "/home/atoll".to_owned(),
    };
    let gid = group.parse().ok().or(account.as_ref().and_then(|fields| fields[3].parse().ok()));
    let (uid, gid) = uid.map_or((OWN_ID, OWN_ID), |uid| (uid, gid.unwrap_or(uid)));
    if uid == OWN_ID || account.is_none_or(|fields| fields[5].len() <= 1) {
        fs::create_dir_all("/etc")?;
        fs::write("/etc/passwd", format!("atoll:x:{uid}:{gid}::{home}:/bin/sh\n{passwd}"))?;
        append(Path::new("/etc/group"), &format!("atoll:x:{gid}:\n"))?;
    }
    Ok(User { uid, gid, home: home.into() })
}

fn try_out(user: &User, program: &str, args: &[&str]) -> Result<()> {
    answers(Command::new(program).args(args).uid(user.uid).gid(user.gid).env("HOME", &user.home))
}

pub fn answers(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output =
        command.stdin(Stdio::null()).env("SSL_CERT_FILE", format!("{BUNDLE}/ca.pem")).output().context(program)?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Gives an image without glibc the libraries that came with the runtime, where glibc's loader looks.
fn add_missing_libraries() -> Result<()> {
    let spares = Path::new(BUNDLE).join("spare");
    for spare in WalkDir::new(&spares).into_iter().flatten().filter(|spare| spare.file_type().is_file()) {
        let place = Path::new("/").join(spare.path().strip_prefix(&spares)?);
        if let Some(folder) = place.parent().filter(|_| !place.exists()) {
            fs::create_dir_all(folder)?;
            fs::copy(spare.path(), &place)?;
        }
    }
    Ok(())
}
