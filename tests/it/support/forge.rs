//! A test's repository, published on a real Gitea.

use serde_json::{Value, json};

use super::{
    gitea::{Gitea, User, eventually},
    repo::Repo,
};

pub struct Forge {
    pub gitea: Gitea,
    pub owner: User,
    pub name: String,
}

/// Pushes the repository to a new Gitea. Git itself has no credential for it: Atoll must use the tracker's token.
pub async fn publish(repo: &mut Repo, mode: &str) -> Forge {
    let gitea = Gitea::start().await;
    let owner = gitea.user("owner").await;
    let name = owner.create_repo("app", false).await;
    repo.sh(&format!("git push -q {} main && git remote add origin {}/{name}.git", owner.remote(&name), gitea.url));
    repo.set(&format!("deliver.mode = '{mode}'\n[tracker]\nkind = 'gitea'\npoll = '1s'"));
    repo.env.push(("GITEA_TOKEN".into(), owner.token.clone()));
    Forge { gitea, owner, name }
}

impl Forge {
    pub async fn call(&self, method: &str, path: &str, body: Value) -> Value {
        self.owner.api(&format!("{method} /repos/{}/{path}", self.name), body).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null).await
    }

    pub async fn issue(&self, title: &str, body: &str) {
        self.owner.create_issue(&self.name, title, body).await;
    }

    pub async fn comments(&self, issue: u64) -> Vec<String> {
        let comments = self.get(&format!("issues/{issue}/comments")).await;
        comments.as_array().unwrap().iter().map(|comment| comment["body"].as_str().unwrap().into()).collect()
    }

    pub async fn pull_from(&self, branch: &str) -> Value {
        let pulls = self.get("pulls?state=open").await;
        pulls.as_array().unwrap().iter().find(|pull| pull["head"]["ref"] == branch).cloned().unwrap_or_default()
    }

    pub async fn merge(&self, branch: &str, method: &str) {
        let call = format!("POST /repos/{}/pulls/{}/merge", self.name, self.pull_from(branch).await["number"]);
        // A message of the maintainer's own, so that the trailer is lost.
        let how = json!({ "Do": method, "MergeTitleField": "Merged", "MergeMessageField": "By hand" });
        eventually("the merge", async || (self.owner.try_api(&call, how.clone()).await.0 == 200).then_some(())).await;
    }
}
