package terminal

import (
	"errors"

	"github.com/spf13/pflag"
)

// FlagFault replaces pflag's errors, which quote what they could not parse, as that may be a password.
func FlagFault(err error) string {
	if e, ok := errors.AsType[*pflag.ValueRequiredError](err); ok {
		return "--" + e.GetFlag().Name + " needs a value"
	}
	if e, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		return "--" + e.GetFlag().Name + " takes " + valueKind(e.GetFlag())
	}
	if e, ok := errors.AsType[*pflag.NotExistError](err); ok && e.GetSpecifiedShortnames() != "" {
		return "unknown shorthand flag (long flags take two dashes)"
	}
	return "unknown flag, not shown in case it is a password"
}

func valueKind(flag *pflag.Flag) string {
	switch flag.Value.Type() {
	case "int", "int64":
		return "a whole number"
	case "size":
		return "a whole number of bytes, or a size such as 64MiB or 1.5GB"
	case "duration":
		return "a duration such as 5s"
	case "stringSlice":
		return "a list with commas"
	default:
		return "no value"
	}
}
