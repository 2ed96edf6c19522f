//! The live view, in a real terminal: tmux.

use crate::support::{gate::Gate, gitea::eventually, repo::Repo};

const AGENT: &str =
    r#"printf 'First thought on %s\n\033[2JLast thought on %s\n' $n $n; gate work-$n; echo $n >file-$n; finish"#;

/// A tmux server of this test's own.
struct Terminal<'a>(&'a Repo);

impl<'a> Terminal<'a> {
    fn run(repo: &'a Repo, flags: &str) -> Self {
        let atoll = env!("CARGO_BIN_EXE_atoll");
        let script =
            format!("was=$(stty -g); {atoll} {flags}; echo \"exit $?\"; [ $was = $(stty -g) ] && echo sane; read _");
        repo.write("../run.sh", script);
        let terminal = Self(repo);
        terminal.tmux("new-session -d -x 110 -y 40 'sh ../run.sh'");
        terminal
    }

    fn tmux(&self, command: &str) -> String {
        self.0.sh(&format!("tmux -u -f /dev/null -S ../tmux {command}"))
    }

    async fn shows(&self, words: &str) -> String {
        eventually(words, async || Some(self.tmux("capture-pane -p")).filter(|screen| screen.contains(words))).await
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        _ = self.0.command("tmux").args(["-S", "../tmux", "kill-server"]).output();
    }
}

#[tokio::test]
async fn it_shows_each_worker_opens_a_stream_and_gives_the_terminal_back() {
    let repo = Repo::new(2, AGENT);
    let (mut gate, terminal) = (Gate::open_to(&repo), Terminal::run(&repo, ""));
    let (first, _second) = (gate.wait_for("work-1"), gate.wait_for("work-2"));
    terminal.shows("Last thought on 1").await;
    let overview = terminal.shows("Last thought on 2").await;
    assert!(overview.contains("0 of 2 done") && !overview.contains("First thought"), "{overview}");

    terminal.tmux("send-keys 2");
    assert!(!terminal.shows("First thought on 2").await.contains("thought on 1"));
    terminal.tmux("send-keys Escape");
    drop(first);
    terminal.shows("1 of 2 done").await;

    terminal.tmux("send-keys C-c");
    let after = terminal.shows("exit 130\nsane").await;
    assert!(
        after.contains("#1 landed as") && after.contains("Nothing is lost") && !after.contains("WORKERS"),
        "{after}"
    );
}

#[tokio::test]
async fn plain_gives_the_lines_even_in_a_terminal() {
    let repo = Repo::new(1, AGENT);
    let (mut gate, terminal) = (Gate::open_to(&repo), Terminal::run(&repo, "--ui plain"));
    drop(gate.wait_for("work-1"));
    assert!(terminal.shows("exit 0").await.contains("#1 | First thought on 1"));
}
