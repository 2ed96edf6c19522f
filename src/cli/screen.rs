//! Puts the live view on the terminal, and gives the terminal back as it was.

use std::{
    io::{IsTerminal, Read, Write},
    time::Duration,
};

use crossterm::{cursor, execute, queue, terminal as tty};
use tokio::{runtime::Handle, sync::mpsc, time::MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::terminal;
use crate::{
    core::event::EventKind,
    events::Feed,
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
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal() && !is_dumb
}

/// The terminal, until this is dropped.
struct Screen(Vec<String>);

impl Screen {
    fn take() -> std::io::Result<Self> {
        tty::enable_raw_mode()?;
        let screen = Self(Vec::new());
        execute!(std::io::stdout(), tty::EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }

    fn draw(&mut self, view: &mut View) -> std::io::Result<()> {
        let (width, height) = tty::size().ok().filter(|&(width, height)| width > 0 && height > 0).unwrap_or((80, 24));
        let lines = view.draw(width.into(), height.into(), jiff::Timestamp::now());
        if lines == self.0 {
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
        self.0 = lines;
        std::io::stdout().write_all(&frame).and_then(|()| std::io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

/// Does nothing unless the view is up.
pub fn give_back() {
    if tty::is_raw_mode_enabled().unwrap_or(false) {
        _ = execute!(std::io::stdout(), tty::LeaveAlternateScreen, cursor::Show);
        _ = tty::disable_raw_mode();
    }
}

/// Shows the view until the run ends or is stopped. What follows is printed as lines, which stay.
pub fn show(runtime: &Handle, mut feed: Feed, mut view: View, stop: &CancellationToken) {
    let mut lasting = Vec::new();
    // A run that is refused at once has no events, and should not make the screen flash.
    let Some(first) = Iterator::next(&mut feed) else { return };
    if let Ok(mut screen) = Screen::take() {
        view.absorb(&first);
        let (pressed, mut keys) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            std::io::stdin().lock().bytes().map_while(Result::ok).try_for_each(|key| pressed.send(key))
        });
        runtime.block_on(async {
            let mut frames = tokio::time::interval(FRAME);
            frames.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    event = Feed::next(&mut feed) => {
                        let Some(event) = event else { return };
                        view.absorb(&event);
                        match event.kind {
                            EventKind::RunEnded { .. } => return lasting.push(event),
                            EventKind::Warning { .. } | EventKind::LandingPaused { .. } | EventKind::Held { .. } | EventKind::Landed { .. } | EventKind::Proposed { .. } => lasting.push(event),
                            _ => {}
                        }
                    }
                    Some(key) = keys.recv() => if key == CTRL_C { stop.cancel() } else { view.press(key.into()) },
                    // Drawing fails once the terminal has closed, which a run that ignores SIGHUP outlives.
                    _ = frames.tick() => if screen.draw(&mut view).is_err() { return },
                    () = stop.cancelled() => return,
                }
            }
        });
    }
    let mut printer = Printer::new(terminal::stdout(), true);
    _ = [first].iter().chain(&lasting).try_for_each(|event| printer.print(event)).and_then(|()| printer.flush());
    terminal::print_lines(feed);
}
