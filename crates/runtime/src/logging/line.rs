//! One line of the log, in each of its forms.

use std::fmt::{Debug, Write};

use kvd_config::{Facility, LogFormat};
use serde_json::Value;
use tracing::field::Field;
use tracing::{Event, Level};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

#[derive(Clone)]
pub struct LogLine {
    time: String,
    level: Level,
    message: String,
}

impl LogLine {
    pub fn new(level: Level, message: String) -> Self {
        let mut time = String::new();
        let _ = SystemTime.format_time(&mut Writer::new(&mut time));
        Self { time, level, message }
    }

    pub fn from_event(event: &Event) -> Self {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        Self::new(*event.metadata().level(), message)
    }

    pub fn get_memory_size(&self) -> usize {
        size_of::<Self>() + self.time.len() + self.message.len()
    }

    /// Escapes control characters, so that a user's text can neither start a new line nor control a terminal.
    fn escape_message(&self) -> String {
        let mut text = String::new();
        for c in self.message.chars() {
            if c.is_control() { text.extend(c.escape_default()) } else { text.push(c) }
        }
        text
    }

    pub fn format_line(&self, format: LogFormat) -> String {
        let time = &self.time;
        let pid = std::process::id();
        let level = super::to_log_level(self.level);
        let quote_message = || Value::from(self.message.as_str());
        match format {
            LogFormat::Text | LogFormat::Legacy => {
                format!("{time} {:>5} {}", self.level, self.escape_message())
            }
            LogFormat::Logfmt => {
                format!(r#"pid={pid} timestamp="{time}" level={level} message={}"#, quote_message())
            }
            LogFormat::Json => {
                format!(
                    r#"{{"pid":{pid},"timestamp":"{time}","level":"{level}","message":{}}}"#,
                    quote_message()
                )
            }
        }
    }

    pub fn format_for_syslog(&self, facility: Facility, ident: &str) -> String {
        let facility = match facility {
            Facility::User => 1,
            Facility::Daemon => 3,
            local_facility => 16 + local_facility as u8 - Facility::Local0 as u8,
        };
        let severity = match self.level {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 5,
            Level::DEBUG => 6,
            Level::TRACE => 7,
        };
        format!("<{}>{ident}[{}]: {}", facility * 8 + severity, std::process::id(), self.escape_message())
    }
}
