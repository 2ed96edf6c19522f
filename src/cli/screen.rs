//! Puts the live view on the terminal, and gives the terminal back as it was.

use std::{
    io::{IsTerminal, Read, Write},
    sync::Arc,
    time::Duration,
};

use crossterm::{cursor, execute, queue, terminal as tty};
use tokio::{runtime::Handle, sync::mpsc, time::MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::terminal;
use crate::{
    core::event::{Event, EventKind},
    env::variable,
    events::Feed,
    logging,
    ui::{stream::Printer, tui::View},
};

const FRAME: Duration = Duration::from_millis(125);
const CTRL_C: u8 = 3;

pub fn is_available() -> bool {
    // A job in the background would be suspended for touching the terminal's modes.
    #[cfg(unix)]
    if nix::unistd::tcgetpgrp(std::io::stdin()) != Ok(nix::unistd::getpgrp()) {
        return false;
    }
    let is_dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
    // The log's lines would be drawn over the view.
    let shows_log = variable(logging::VARIABLE).is_some() && std::io::stderr().is_terminal();
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal() && !is_dumb && !shows_log
}

/// Keeps the terminal in raw mode, on its alternate screen, until it is dropped.
struct Screen {
    drawn: Vec<String>,
}

impl Screen {
    fn take() -> std::io::Result<Self> {
        tty::enable_raw_mode()?;
        let screen = Self { drawn: Vec::new() };
        execute!(std::io::stdout(), tty::EnterAlternateScreen, cursor::Hide)?;
        Ok(screen)
    }

    fn draw(&mut self, view: &mut View) -> std::io::Result<()> {
        let (width, height) = tty::size().ok().filter(|&(width, height)| width > 0 && height > 0).unwrap_or((80, 24));
        let lines = view.draw(width.into(), height.into(), jiff::Timestamp::now());
        if lines == self.drawn {
            return Ok(());
        }
        let has_colour = anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never;
        let mut frame = Vec::new();
        queue!(frame, tty::BeginSynchronizedUpdate)?;
        for (line, row) in lines.iter().zip(0..) {
            queue!(frame, cursor::MoveTo(0, row), tty::Clear(tty::ClearType::UntilNewLine))?;
            write!(frame, "{}", if has_colour { line.into() } else { console::strip_ansi_codes(line) })?;
        }
        queue!(frame, tty::EndSynchronizedUpdate)?;
        self.drawn = lines;
        std::io::stdout().write_all(&frame).and_then(|()| std::io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore_terminal();
    }
}

/// Does nothing unless the view is showing. Errors are ignored, since the terminal may have closed.
pub fn restore_terminal() {
    if tty::is_raw_mode_enabled().unwrap_or(false) {
        _ = execute!(std::io::stdout(), tty::LeaveAlternateScreen, cursor::Show);
        _ = tty::disable_raw_mode();
    }
}

/// Shows the view until the run ends or is stopped. The view then vanishes, so its most important events are printed
/// again as plain lines, and so is every event that follows.
pub fn show(runtime: &Handle, mut feed: Feed, mut view: View, stop: &CancellationToken) {
    // A run that is refused at once has no events, and should not make the screen flash.
    let Some(first) = Iterator::next(&mut feed) else { return };
    view.absorb(&first);
    let mut to_print = vec![first];
    match Screen::take() {
        Ok(screen) => to_print.extend(runtime.block_on(run_view(screen, &mut feed, view, stop))),
        Err(error) => tracing::warn!(%error, "cannot show the live view"),
    }
    let mut printer = Printer::new(terminal::stdout(), true);
    _ = to_print.iter().try_for_each(|event| printer.print(event)).and_then(|()| printer.flush());
    terminal::print_lines(feed);
}

/// Draws the view and passes keys to it. Returns the events that are worth printing afterwards.
async fn run_view(mut screen: Screen, feed: &mut Feed, mut view: View, stop: &CancellationToken) -> Vec<Arc<Event>> {
    let mut to_print = Vec::new();
    let mut keys = read_keys();
    let mut frames = tokio::time::interval(FRAME);
    frames.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            event = Feed::next(feed) => {
                let Some(event) = event else { break };
                view.absorb(&event);
                if is_worth_printing(&event.kind) {
                    to_print.push(event.clone());
                }
                if matches!(event.kind, EventKind::RunEnded { .. }) {
                    break;
                }
            }
            Some(key) = keys.recv() => if key == CTRL_C { stop.cancel() } else { view.press(key.into()) },
            // Drawing fails once the terminal has closed. A run that ignores SIGHUP goes on without the view.
            _ = frames.tick() => if screen.draw(&mut view).is_err() { break },
            () = stop.cancelled() => break,
        }
    }
    to_print
}

fn read_keys() -> mpsc::UnboundedReceiver<u8> {
    let (sender, keys) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        for key in std::io::stdin().lock().bytes().map_while(Result::ok) {
            if sender.send(key).is_err() {
                return;
            }
        }
    });
    keys
}

fn is_worth_printing(kind: &EventKind) -> bool {
    matches!(
        kind,
        EventKind::Warning { .. }
            | EventKind::LandingPaused { .. }
            | EventKind::Held { .. }
            | EventKind::Landed { .. }
            | EventKind::Proposed { .. }
            | EventKind::RunEnded { .. }
    )
}
