add_subdirectory(psd-train)
