//! The token that a user gives a job: in the environment, or in a private file.

use std::fs::{DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::token::{Token, random};
use super::wire;
use crate::base::{Error, Result, env};

const VARIABLE: &str = "EBUF_TOKEN";
/// The value that means no token, in upper or lower case.
const NONE: &str = "none";

/// The text of the user's token, and the file that it came from, if any.
#[derive(Clone)]
pub(super) struct Secret {
    text: Option<String>,
    file: Option<PathBuf>,
}

impl Secret {
    /// Normalises line ends and other white space, so that a copy of a token equals its original.
    pub fn of(text: &str) -> Self {
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        Self { text: Some(text).filter(|text| !text.eq_ignore_ascii_case(NONE)), file: None }
    }

    pub fn none() -> Self {
        Self::of(NONE)
    }

    pub fn from_env() -> Option<Self> {
        env::text(VARIABLE).map(|text| Self::of(&text))
    }

    /// Reads the token file in the user's configuration folder, and first makes it if it is
    /// missing.
    pub fn from_users_file() -> Result<Self> {
        let absolute = |path: &PathBuf| path.is_absolute();
        let folder = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(absolute);
        let folder =
            folder.or_else(|| Some(std::env::home_dir().filter(absolute)?.join(".config")));
        let folder = folder.ok_or_else(|| {
            Error::invalid(format!(
                "there is no home folder for the job's token: give all ranks one secret in {VARIABLE}"
            ))
        })?;
        Self::from_file(folder.join("elastic-buffer/token"))
    }

    fn from_file(path: PathBuf) -> Result<Self> {
        let failed = |verb: &str, error: io::Error| {
            let cause = format!("{error}; or give all ranks one secret in {VARIABLE}");
            Error::system(format!("{verb} the token file {}", path.display()), cause)
        };
        let mut file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                create(&path).map_err(|error| failed("make", error))?;
                File::open(&path)
            }
            file => file,
        }
        .map_err(|error| failed("read", error))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(|error| failed("read", error))?;
        // A byte-order mark chooses the encoding, and is left out.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        if text.trim().is_empty() {
            return Err(Error::invalid(format!(
                "the token file {} is empty: put a secret in it, or remove it to get a new one",
                path.display()
            )));
        }
        make_private(&file, &path).map_err(|error| failed("keep other users out of", error))?;
        Ok(Self { file: Some(path), ..Self::of(&text) })
    }

    pub fn is_none(&self) -> bool {
        self.text.is_none()
    }

    /// The job's token, derived from this secret and the job's name.
    pub fn token(&self, job: &str) -> Token {
        Token::of(&wire::encode(&(job, &self.text)))
    }

    /// For error messages: where this rank's token is, and how all ranks can get the same.
    pub fn how_to_share(&self) -> String {
        let by_variable = format!("give all ranks one secret in {VARIABLE}");
        match (&self.file, &self.text) {
            (Some(path), _) => format!(
                "This rank's is in {}: copy that file to the other hosts, or {by_variable}",
                path.display()
            ),
            (None, Some(_)) => format!("This rank's is in {VARIABLE}: give all ranks that value"),
            (None, None) => format!("This rank has none: {by_variable}"),
        }
    }
}

/// Makes the token file. Ranks on any number of hosts may do this at once: the file gets its name
/// only when it is complete, and is never replaced, so all read the first one's token.
fn create(path: &Path) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(temporary, "{}", hex::encode(random::<32>().map_err(io::Error::other)?))?;
    temporary.as_file().sync_all()?;
    match temporary.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

/// Removes other users' access, which an editor or a copy often leaves on a file.
fn make_private(file: &File, path: &Path) -> io::Result<()> {
    let mode = file.metadata()?.permissions().mode();
    if mode & 0o077 != 0 {
        file.set_permissions(Permissions::from_mode(mode & 0o700))?;
        tracing::warn!(
            "the token file {} was open to other users, and is now private. \
             If they may have read it, remove it to get a new token",
            path.display()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mode(path: &Path) -> u32 {
        path.metadata().unwrap().permissions().mode() & 0o777
    }

    #[test]
    fn ranks_that_start_at_once_make_one_private_file() {
        let (home, start) = (tempfile::tempdir().unwrap(), std::sync::Barrier::new(16));
        let mut tokens = std::collections::HashSet::new();
        for round in 0..8 {
            let folder = home.path().join(format!("{round}/.config/elastic-buffer"));
            let path = folder.join("token");
            let rank = || {
                start.wait();
                Secret::from_file(path.clone()).unwrap().text.unwrap()
            };
            let texts = std::thread::scope(|scope| {
                [(); 16].map(|()| scope.spawn(rank)).map(|thread| thread.join().unwrap())
            });
            let saved = std::fs::read_to_string(&path).unwrap();
            assert!(texts.iter().all(|text| text.len() == 64 && text == saved.trim()));
            assert_eq!((mode(&folder), mode(&path)), (0o700, 0o600));
            assert_eq!(folder.read_dir().unwrap().count(), 1);
            assert!(tokens.insert(saved));
        }
    }

    #[test]
    fn a_file_reads_the_same_in_any_encoding_and_becomes_private() {
        let utf16 = |bytes: fn(u16) -> [u8; 2]| {
            Vec::from_iter("\u{feff}grün\r\n42\r\n".encode_utf16().flat_map(bytes))
        };
        let plain = ["grün\n42", "grün\r\n42\r\n", "\u{feff}grün\n42\n", "\n\tgrün \n42\u{a0}\n\n"];
        let wide = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("token");
        for bytes in plain.map(Vec::from).into_iter().chain(wide) {
            std::fs::write(&path, &bytes).unwrap();
            std::fs::set_permissions(&path, Permissions::from_mode(0o664)).unwrap();
            assert_eq!(Secret::from_file(path.clone()).unwrap().text.unwrap(), "grün 42");
            assert_eq!((mode(&path), std::fs::read(&path).unwrap()), (0o600, bytes));
        }
    }

    #[test]
    fn a_file_that_gives_no_token_is_named() {
        let home = tempfile::tempdir().unwrap();
        let blank = home.path().join("blank");
        std::fs::write(&blank, "\u{feff} \r\n").unwrap();
        for (path, hint) in
            [(blank.join("token"), VARIABLE), (home.path().into(), VARIABLE), (blank, "is empty")]
        {
            let message = Secret::from_file(path.clone()).map(drop).unwrap_err().to_string();
            assert!(
                message.contains(path.to_str().unwrap()) && message.contains(hint),
                "{message}"
            );
        }
    }
}
