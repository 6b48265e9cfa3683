package main

import (
	"errors"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// size is a flag for a number of bytes, such as 1048576, 64MiB or 1.5GB.
type size int64

func (s *size) Set(text string) error {
	text = strings.TrimSpace(text)
	if n, err := strconv.ParseInt(text, 0, 64); err == nil {
		*s = size(n)
		return nil
	}
	// The library would read 1,5GiB as 15 GiB, and 1.000 as one byte.
	if strings.Contains(text, ",") || strings.Trim(text, "0123456789.") == "" {
		return errors.New("ambiguous size")
	}
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64 {
		return errors.New("not a size")
	}
	*s = size(n)
	return nil
}

func (s *size) String() string { return strings.ReplaceAll(humanize.IBytes(uint64(*s)), " ", "") }
func (s *size) Type() string   { return "size" }
