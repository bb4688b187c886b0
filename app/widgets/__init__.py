"""What the pages share. Streamlit puts the folder above on `sys.path`."""
