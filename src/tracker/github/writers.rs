//! Who has write access, and so is trusted.

use std::collections::HashMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    core::issue::Author,
    tracker::{
        forge::{Access, Forge},
        http::{escape, unless},
    },
};

#[derive(Deserialize)]
pub struct Actor {
    #[serde(rename = "__typename")]
    kind: String,
    login: String,
}

/// Known from one list if the token may read it, or else asked person by person.
pub struct Writers<'a> {
    forge: &'a Forge,
    known: HashMap<String, bool>,
    complete: bool,
}

impl<'a> Writers<'a> {
    pub async fn read(forge: &'a Forge) -> Result<Self> {
        let path = format!("{}/collaborators?per_page=100", forge.repo);
        let list: Option<Vec<Value>> = unless(&[403, 404], forge.http.pages(&path).await)?;
        let entry = |user: &Value| Some((user["login"].as_str()?.to_lowercase(), user["permissions"]["push"] == true));
        Ok(Self { forge, known: list.iter().flatten().filter_map(entry).collect(), complete: list.is_some() })
    }

    pub async fn include(&mut self, login: &str) -> Result<bool> {
        let login = login.to_lowercase();
        if !self.complete && !self.known.contains_key(&login) {
            let path = format!("{}/collaborators/{}/permission", self.forge.repo, escape(&login));
            match unless(&[403], unless(&[404], self.forge.http.get::<Access>(&path).await))? {
                Some(access) => _ = self.known.insert(login.clone(), access.is_some_and(|access| access.may_write())),
                // A token that can only read is told nothing.
                None => self.complete = true,
            }
        }
        let owner = self.forge.http.location.repo.split('/').next().unwrap_or_default();
        Ok(self.known.get(&login).copied().unwrap_or_else(|| login.eq_ignore_ascii_case(owner)))
    }

    pub async fn vet(&mut self, actor: &Option<Actor>) -> Result<Author> {
        let (login, trusted) = match actor {
            Some(Actor { kind, login }) if kind == "User" => (login.clone(), self.include(login).await?),
            // GraphQL leaves the suffix off, and an app may have the same name as a person.
            Some(Actor { login, .. }) => (format!("{login}[bot]"), false),
            None => ("ghost".into(), false),
        };
        Ok(Author { login, trusted })
    }
}
