"""`SendResult`. It has its own module because `errors` needs it, and `messages` needs `errors`."""

from dataclasses import dataclass


@dataclass(slots=True)
class SendResult:
    """What a send did. Fields that the provider cannot know are None."""

    message_id: str
    sequence_number: int | None = None
    duplicate: bool | None = None
